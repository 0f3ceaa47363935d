"""What knows Keras and tf_keras."""
