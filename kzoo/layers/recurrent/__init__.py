"""Recurrent layers, and the attention and copy mechanisms that go with them."""
