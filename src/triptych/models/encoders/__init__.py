"""What a family must say of each modality that it takes."""
