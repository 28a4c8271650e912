"""Reservations and drains, present and booked ahead.

Times here are by the wall clock, since a booking is for a time of day. Until it starts, a booking
is in the chooser's store. Then it becomes its host's stored fields, as a reservation that starts
at once does, so every chooser sees it.
"""
