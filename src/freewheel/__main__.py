from freewheel.cli import main

main()
