"""An HTTP server for an artifact, speaking the Open Inference Protocol (KServe v2)."""
