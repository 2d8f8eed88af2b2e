import card
import training

training.join()
card.compute(20)
print("under way", flush=True)
training.finish()
