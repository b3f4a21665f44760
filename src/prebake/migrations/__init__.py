"""What is known of older formats, so that their datasets open and their states load."""
