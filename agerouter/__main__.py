from agerouter.cli import main

main()
