"""`mode=gate`: may the candidate replace the baseline?"""
