from sparkml.cli import main

main()
