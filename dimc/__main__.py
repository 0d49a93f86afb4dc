from dimc.cli import main

main()
