"""`paceline report`: one page that holds an incident, for a ticket."""
