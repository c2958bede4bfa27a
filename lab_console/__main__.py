from lab_console.cli.main import program

program()
