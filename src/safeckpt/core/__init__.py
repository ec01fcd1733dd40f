"""Live state to flat records and back. Nothing here touches a file."""
