"""A batch's answers as a spreadsheet, with the doubtful values marked."""
