"""The driver behind `check`: it draws shapes, judges each run and shrinks what fails."""
