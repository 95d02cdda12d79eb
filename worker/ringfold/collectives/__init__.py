"""What each collective signs, returns and schedules."""
