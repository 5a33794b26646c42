from taskscope.cli.main import main

main()
