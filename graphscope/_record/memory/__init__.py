"""What a node keeps alive for its backward."""
