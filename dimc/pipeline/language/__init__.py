"""What clients ask of a language model beyond a text: constraints, tools, thoughts and log probabilities."""
