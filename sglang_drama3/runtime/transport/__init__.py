"""What passes between the API process and the stages."""
