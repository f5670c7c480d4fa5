"""Wraps Dynamo's compiler of frames, runs the passes when a trace ends, and adjusts the frame's guards."""
