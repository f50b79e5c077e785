"""LSTM and GRU models."""
