"""The types of all reports. Their field names are the JSON keys."""
