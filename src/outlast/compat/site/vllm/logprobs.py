from outlast import Logprob
