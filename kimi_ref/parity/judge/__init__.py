"""The judge: is each tap of a dump within what round-off can do?"""
