"""Takes over the instructions and calls that concern rows, while Dynamo traces a frame."""
