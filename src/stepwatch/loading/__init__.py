"""From paths and URLs to analysed runs and traces, in parallel where there are many."""
