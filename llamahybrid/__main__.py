from llamahybrid._cli import main

main()
