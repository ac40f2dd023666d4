from cpfast.cli import main

main()
