"""Compare graphs with eager calls, to find what no guard can see."""
