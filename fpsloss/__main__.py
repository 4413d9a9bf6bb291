from fpsloss.cli import app

app(prog_name="fpsloss")
