# Nothing that the doctor does takes long, so a missing rank is reported soon.
runtime: {timeout: 60}
