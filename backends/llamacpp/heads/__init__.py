"""Multi-token prediction heads, which libllama calls NextN."""
