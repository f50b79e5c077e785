"""kzoo: attention models and pretraining recipes for Keras 3 and TensorFlow."""
