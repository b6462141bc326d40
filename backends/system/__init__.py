"""What any process needs of its machine: files, hardware and logs."""
