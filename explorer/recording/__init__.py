"""The recording reverse proxy, and the reader that follows its log. Neither loads a model."""
