"""What scores a response: functions, reward models and servers."""
