"""What pages and exports draw: series, stacks and timelines, beside a report's figures."""
