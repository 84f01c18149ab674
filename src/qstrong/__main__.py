from qstrong.cli import main

main()
