"""kzoo's commands. Each parses its flags before it imports TensorFlow, and hands a job its options."""
