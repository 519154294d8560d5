"""What people see: the API's answers as HTML. Start reading at app.py."""
