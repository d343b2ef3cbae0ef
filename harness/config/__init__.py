"""What can be set, what each setting means for a resume, and how settings are composed and saved."""
