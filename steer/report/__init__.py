"""The `Result` base class and its output formats: terminal tables, JSON, CSV, figures and HTML."""
