"""Each recipe's record of rounds and promotions, which decides who the champion is."""
