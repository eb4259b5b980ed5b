"""Samples that are not independent, such as frames of a video, and splits that keep them whole."""
