"""`paceline replay`: tries policies on recordings, or on Inspector's logs."""
