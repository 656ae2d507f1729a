from triptych_cli.main import main

main()
