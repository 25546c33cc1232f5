from spinkv.cli.main import main

main()
