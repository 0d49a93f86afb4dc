"""An HTTP server for artifacts. It speaks the Open Inference Protocol (KServe v2), and some of OpenAI's routes."""
