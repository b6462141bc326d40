"""Speed comparisons with other servers."""
