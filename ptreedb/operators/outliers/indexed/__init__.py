"""The stored index: its build, and the execution of `outliers` with it.

An index holds the complete rows of some columns in Peano order, with the root count and the box of each leaf. A query
uses it to find the few rows that can reach the result and every row that can be among their k nearest. The in-memory
executor then scores those rows with the whole table's scaling, so the result is the same bit for bit.

A row that was appended, updated or incomplete at the build is unindexed, and is read from the table.
"""
