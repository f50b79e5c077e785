"""Published alternatives to the Transformer's norms, feed-forward layers and residual connections."""
