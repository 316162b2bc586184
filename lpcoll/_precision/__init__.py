"""What codecs do to each parameter in training, and the widths that `auto` takes from that."""
