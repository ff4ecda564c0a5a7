"""What training minimises. The step and validation know no other loss."""
