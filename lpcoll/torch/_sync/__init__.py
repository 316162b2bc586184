"""`WeightSync`: a trainer's weights go to inference workers as differences."""
